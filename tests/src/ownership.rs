//! The ownership rules, as programs that must not compile.
//!
//! Stable rustdoc does not check error codes. So each program has a twin that does compile, and
//! differs only in the offending line.

macro_rules! rules {
    ($($name:ident: $code:ident { $setup:literal, allowed: $good:literal, refused: $bad:literal })*) => {$(
        #[doc = rules!(@program "no_run", $setup, $good)]
        #[doc = rules!(@program concat!("compile_fail,", stringify!($code)), $setup, $bad)]
        mod $name {}
    )*};
    (@program $attributes:expr, $setup:literal, $line:literal) => {
        concat!(
            "```", $attributes, "\nuse rdma_async::*;\n",
            "async fn check(domain: ProtectionDomain, pair: QueuePair) -> Result<()> {\n",
            $setup, "\n", $line, "\nOk(())\n}\n```"
        )
    };
}

rules! {
    a_buffer_is_given_to_its_operation: E0382 {
        "let mut buffer = domain.allocate(8)?; let sending = pair.send(buffer);",
        allowed: "buffer = sending.await?; buffer[0] = 1;",
        refused: "buffer[0] = 1;"
    }
    a_buffer_is_given_to_its_receive: E0382 {
        "let buffer = domain.allocate(8)?;",
        allowed: "let _first = buffer[0]; pair.post_recv(buffer)?;",
        refused: "pair.post_recv(buffer)?; let _first = buffer[0];"
    }
    storage_is_given_to_its_exposure: E0382 {
        "let mut bytes = vec![0; 8]; let memory = domain.expose(bytes, Access::WRITE)?;",
        allowed: "bytes = memory.revoke()?; bytes.push(1);",
        refused: "bytes.push(1);"
    }
    borrowed_storage_cannot_be_exposed: E0597 {
        "let mut bytes = [0_u8; 8];",
        allowed: "domain.expose(bytes, Access::WRITE)?;",
        refused: "domain.expose(&mut bytes[..], Access::WRITE)?;"
    }
    exposed_memory_does_not_dereference: E0308 {
        "let memory = domain.expose(vec![0; 8], Access::WRITE)?;",
        allowed: "let _bytes: &[u8] = &memory.revoke()?;",
        refused: "let _bytes: &[u8] = &memory;"
    }
    exposed_memory_does_not_convert_to_a_slice: E0277 {
        "let memory = domain.expose(vec![0; 8], Access::WRITE)?; fn look(_: impl AsRef<[u8]>) {}",
        allowed: "look(memory.revoke()?);",
        refused: "look(memory);"
    }
    a_buffer_cannot_be_resized: E0599 {
        "let mut buffer = domain.allocate(8)?;",
        allowed: "buffer.to_vec().resize(9, 0);",
        refused: "buffer.resize(9, 0);"
    }
    a_buffer_cannot_be_cloned: E0277 {
        "let buffer = domain.allocate(8)?;",
        allowed: "Clone::clone(&buffer.to_vec());",
        refused: "<Buffer as Clone>::clone(&buffer);"
    }
    a_borrow_of_local_memory_cannot_escape: E0521 {
        "let memory = domain.register(vec![0; 8])?; let mut kept = Vec::new();",
        allowed: "memory.with_bytes(.., |bytes| kept.push(bytes[0]))?;",
        refused: "memory.with_bytes(.., |bytes| kept.push(&bytes[0]))?;"
    }
    a_mutable_borrow_of_local_memory_cannot_escape: E0521 {
        "let memory = domain.register(vec![0; 8])?; let mut kept = Vec::new();",
        allowed: "memory.with_bytes_mut(.., |bytes| kept.push(bytes[0]))?;",
        refused: "memory.with_bytes_mut(.., |bytes| kept.push(&mut bytes[0]))?;"
    }
    foreign_memory_needs_unsafe: E0133 {
        "let start = std::ptr::NonNull::dangling();",
        allowed: "unsafe { ForeignMemory::from_raw(start, 0, ()) };",
        refused: "ForeignMemory::from_raw(start, 0, ());"
    }
    exposed_storage_comes_back_as_the_same_type: E0308 {
        "struct Tagged<F>(Vec<u8>, F); type Any = fn(&u8); type One = fn(&'static u8); \
         impl<F> AsMut<[u8]> for Tagged<F> { fn as_mut(&mut self) -> &mut [u8] { &mut self.0 } } \
         let memory = domain.expose(Tagged::<Any>(vec![0], |_| ()), Access::READ)?;",
        allowed: "ExposedMemory::<Tagged<Any>>::revoke(memory)?;",
        refused: "ExposedMemory::<Tagged<One>>::revoke(memory)?;"
    }
    registered_storage_comes_back_as_the_same_type: E0308 {
        "struct Tagged<F>(Vec<u8>, F); type Any = fn(&u8); type One = fn(&'static u8); \
         impl<F> AsMut<[u8]> for Tagged<F> { fn as_mut(&mut self) -> &mut [u8] { &mut self.0 } } \
         let memory = domain.register(Tagged::<Any>(vec![0], |_| ()))?;",
        allowed: "drop::<LocalMemory<Tagged<Any>>>(memory);",
        refused: "drop::<LocalMemory<Tagged<One>>>(memory);"
    }
    a_grant_is_given_to_its_revocation: E0382 {
        "let memory = domain.register(vec![0; 8])?; let grant = memory.grant(.., Access::WRITE, &pair).await?;",
        allowed: "grant.remote(); grant.revoke().await?;",
        refused: "grant.revoke().await?; grant.remote();"
    }
    a_grant_does_not_lend_its_bytes: E0308 {
        "let memory = domain.register(vec![0; 8])?; let grant = memory.grant(.., Access::READ, &pair).await?;",
        allowed: "let _bytes: &[u8] = &memory.with_bytes(.., <[u8]>::to_vec)?;",
        refused: "let _bytes: &[u8] = &grant;"
    }
    shared_bytes_are_registered_only_as_read_only: E0277 {
        "let bytes = std::sync::Arc::<[u8]>::from([0; 8]);",
        allowed: "domain.register(ReadOnly(bytes))?;",
        refused: "domain.register(bytes)?;"
    }
    borrowed_bytes_cannot_be_registered_as_read_only: E0597 {
        "let bytes = [0_u8; 8];",
        allowed: "domain.register(ReadOnly(bytes))?;",
        refused: "domain.register(ReadOnly(&bytes[..]))?;"
    }
    mapping_a_file_needs_unsafe: E0133 {
        "let file = std::fs::File::open(std::path::PathBuf::new()).unwrap();",
        allowed: "unsafe { ForeignMemory::map_file(&file) }?;",
        refused: "ForeignMemory::map_file(&file)?;"
    }
    a_joined_transfer_cannot_outlive_any_of_its_memories: E0505 {
        "let (first, second) = (domain.register(vec![0; 8])?, domain.register(vec![0; 8])?); \
         let read = |memory| Transfer::read(memory, RemoteRegion::new(0, 8, 0)); \
         let transfer = read(&first).and(read(&second)).over([&pair]);",
        allowed: "transfer.await?; second.release().await?;",
        refused: "second.release().await?; transfer.await?;"
    }
    an_operation_cannot_outlive_its_queue_pair: E0505 {
        "let operation = pair.execute(Request::probe());",
        allowed: "operation.await?; drop(pair);",
        refused: "drop(pair); operation.await?;"
    }
    a_transfer_cannot_outlive_its_memory: E0505 {
        "let memory = domain.register(vec![0; 8])?; \
         let transfer = Transfer::read(&memory, RemoteRegion::new(0, 8, 0)).over([&pair]);",
        allowed: "transfer.await?; memory.release().await?;",
        refused: "memory.release().await?; transfer.await?;"
    }
}
