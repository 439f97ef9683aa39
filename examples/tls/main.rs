//! TLS over RDMA with rustls. RDMA neither encrypts nor authenticates, and a byte stream takes TLS
//! exactly as a `TcpStream` does.
//!
//! The key beside this file is public, so use it for nothing else. To make a pair of your own:
//!
//! ```sh
//! openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365 \
//!     -subj /CN=example.test -addext subjectAltName=DNS:example.test \
//!     -addext basicConstraints=critical,CA:FALSE -keyout key.pem -out certificate.pem
//! ```

#[path = "../roles.rs"]
mod roles;

use std::sync::Arc;

use rdma_async::{ByteStream, StreamListener};
use roles::Error;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

const CERTIFICATE: &[u8] = include_bytes!("certificate.pem");
const KEY: &[u8] = include_bytes!("key.pem");

#[tokio::main]
async fn main() -> Result<(), Error> {
    let listen = async |address| {
        let listener = StreamListener::bind(address).await?;
        Ok((listener.local_addr(), serve(listener)))
    };
    roles::run(listen, ask).await
}

/// Any provider of cryptography will do. This one builds without a C compiler.
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls_graviola::default_provider())
}

async fn serve(listener: StreamListener) -> Result<(), Error> {
    let (chain, key) =
        (vec![CertificateDer::from_pem_slice(CERTIFICATE)?], PrivateKeyDer::from_pem_slice(KEY)?);
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    let acceptor = TlsAcceptor::from(Arc::new(config));
    loop {
        let (stream, acceptor) = (listener.accept().await?, acceptor.clone());
        tokio::spawn(async move {
            let peer = stream.peer_addr();
            if let Err(error) = echo(acceptor, stream).await {
                eprintln!("{peer}: {error}");
            }
        });
    }
}

async fn echo(acceptor: TlsAcceptor, stream: ByteStream) -> std::io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(acceptor.accept(stream).await?);
    tokio::io::copy(&mut reader, &mut writer).await?;
    writer.shutdown().await
}

async fn ask(address: String) -> Result<(), Error> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(CERTIFICATE)?)?;
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let stream = ByteStream::connect(address).await?;
    let stream =
        TlsConnector::from(Arc::new(config)).connect("example.test".try_into()?, stream).await?;
    let version = stream.get_ref().1.protocol_version().ok_or("the handshake did not finish")?;

    let (mut reader, mut writer) = tokio::io::split(stream);
    let (request, mut reply) = ("a secret ".repeat(100_000), String::new());
    let write = async {
        writer.write_all(request.as_bytes()).await?;
        writer.shutdown().await
    };
    tokio::try_join!(write, reader.read_to_string(&mut reply))?;
    if reply != request {
        return Err("the reply differs from the request".into());
    }
    println!("{} bytes echoed intact over {version:?}", reply.len());
    Ok(())
}
