//! Copies a span and computes its CRC-32 in one pass.
//!
//! The copy waits for memory and the CRC for the multiplier, so together they take little longer than
//! the copy alone. The method is Gopal et al.'s, "Fast CRC Computation for Generic Polynomials Using
//! PCLMULQDQ Instruction": each block is folded onto the next, which leaves one with the same CRC.

#![allow(unsafe_code)]

use super::span::Span;

impl Span {
    /// Whether [`append_with_crc`](Self::append_with_crc) beats a copy and a later CRC for so many
    /// bytes.
    #[inline]
    pub fn has_fast_crc(len: usize) -> bool {
        blocks::is_usable(len)
    }

    /// Appends the span to `bytes`. Given the CRC of what precedes the span, returns that of both.
    #[inline]
    pub fn append_with_crc(self, bytes: &mut Vec<u8>, crc: u32) -> u32 {
        let start = bytes.len();
        let crc = blocks::append_blocks(self, bytes, crc);
        let (rest, done) = (bytes.len(), bytes.len() - start);
        if done == self.len() {
            return crc;
        }
        self.get(done, self.len() - done).inspect(|tail| tail.append_to(bytes));
        update(crc, &bytes[rest..])
    }
}

#[inline]
fn update(crc: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(crc);
    hasher.update(bytes);
    hasher.finalize()
}

#[cfg(not(target_arch = "x86_64"))]
mod blocks {
    pub fn is_usable(_len: usize) -> bool {
        false
    }

    pub fn append_blocks(_source: super::Span, _bytes: &[u8], crc: u32) -> u32 {
        crc
    }
}

#[cfg(target_arch = "x86_64")]
mod blocks {
    use super::{Span, update};

    const BLOCK: usize = 128;
    /// A processor's own prefetching stops at the end of a page, which is where the next packet starts.
    const PREFETCH_DISTANCE: usize = 4096;
    /// The factors that move the two halves of 16 bytes one block on.
    static FACTORS: [u64; 2] = [factor(8 * BLOCK + 32), factor(8 * BLOCK - 32)];

    /// x^`exponent` modulo the CRC's polynomial, reflected in 33 bits.
    const fn factor(mut exponent: usize) -> u64 {
        let mut power: u32 = 1 << 31;
        while exponent > 0 {
            power = (power >> 1) ^ (0xedb8_8320 * (power & 1));
            exponent -= 1;
        }
        (power as u64) << 1
    }

    #[inline]
    pub fn is_usable(len: usize) -> bool {
        len >= 4 * BLOCK
            && is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("vpclmulqdq")
    }

    /// Repeats instructions for each 32 bytes of a block. `\n` stands for their index, and so names
    /// the register that they are folded into.
    macro_rules! each_quarter {
        ($($line:literal),+) => { concat!(".irp n,0,1,2,3\n", $($line, "\n",)+ ".endr") };
    }

    /// Appends as many of the span's whole blocks as it can, and returns `crc` updated with them.
    ///
    /// This is assembly because each intrinsic is a call in an unoptimised build, which would make
    /// every test of bulk data crawl.
    #[inline]
    pub fn append_blocks(source: Span, bytes: &mut Vec<u8>, crc: u32) -> u32 {
        if !is_usable(source.len()) {
            return crc;
        }
        let (len, mut folded) = (source.len() / BLOCK * BLOCK, [0_u8; BLOCK]);
        bytes.reserve(len);
        // SAFETY: the processor has these instructions. They read `len` bytes of the span, which
        // `Span::new` promises are readable, and fill as many of the room that was just reserved, and
        // `folded`. `len` is a multiple of the block, and more than one, so the loop ends there.
        // A prefetch accesses nothing, so its address need not be valid.
        unsafe {
            std::arch::asm!(
                "vbroadcasti128 ymm4, [{factors}]",
                each_quarter!(r"vmovdqu ymm\n, [rsi + 32 * \n]", r"vmovdqu [rdi + 32 * \n], ymm\n"),
                "vmovd xmm5, {state:e}",
                "vpxor ymm0, ymm0, ymm5",
                "mov ecx, {block}",
                "2:",
                "prefetcht0 [rsi + rcx + {ahead}]",
                "prefetcht0 [rsi + rcx + {ahead} + 64]",
                each_quarter!(
                    r"vmovdqu ymm5, [rsi + rcx + 32 * \n]",
                    r"vmovdqu [rdi + rcx + 32 * \n], ymm5",
                    r"vpclmulqdq ymm6, ymm\n, ymm4, 0x00",
                    r"vpclmulqdq ymm\n, ymm\n, ymm4, 0x11",
                    r"vpxor ymm5, ymm5, ymm6",
                    r"vpxor ymm\n, ymm\n, ymm5"
                ),
                "add rcx, {block}",
                "cmp rcx, rdx",
                "jb 2b",
                each_quarter!(r"vmovdqu [r8 + 32 * \n], ymm\n"),
                "vzeroupper",
                factors = in(reg) &raw const FACTORS,
                state = in(reg) !crc,
                block = const BLOCK,
                ahead = const PREFETCH_DISTANCE,
                in("rsi") source.as_ptr(),
                in("rdi") bytes.spare_capacity_mut().as_mut_ptr(),
                in("rdx") len,
                in("r8") &raw mut folded,
                out("rcx") _,
                clobber_abi("C"),
                options(nostack),
            );
            bytes.set_len(bytes.len() + len);
        }
        // The earlier CRC is part of the folded block, so this starts from a state of zero.
        update(u32::MAX, &folded)
    }
}

#[test]
fn the_copy_is_exact_and_its_crc_is_the_usual_one() {
    let mut random = fastrand::Rng::with_seed(0);
    let mut source = Vec::from_iter((0..4200).map(|_| random.u8(..)));
    let (expected, span) = (source.clone(), Span::lend(&mut source));
    for len in (0..800).chain([1024, 2048, 4095, 4096]) {
        let (offset, mut bytes) = (random.usize(..64), vec![random.u8(..); random.usize(..40)]);
        let (head, earlier) = (bytes.len(), crc32fast::hash(&bytes));
        let crc = span.get(offset, len).unwrap().append_with_crc(&mut bytes, earlier);
        assert_eq!(bytes[head..], expected[offset..][..len]);
        assert_eq!(crc, crc32fast::hash(&bytes), "{len} bytes");
    }
}
