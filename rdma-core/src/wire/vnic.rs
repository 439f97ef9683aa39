//! Omni-Path's 16B packet with an Ethernet frame in it.
//!
//! ```text
//! | L2 header (18) | L4 header (2) | frame, no FCS | pad (0 to 7) | ICRC (4) | tail (1) |
//! ```
//!
//! The headers are five little-endian words. The ICRC's algorithm is not public, so that field is
//! written as zeros and never read.

use std::ops::Range;

use crate::address::ExtendedLid;

/// The bytes before the frame.
pub const HEADER_LEN: usize = 20;
/// The shortest frame. Shorter ones are extended with zeros.
pub const MIN_FRAME_LEN: usize = 60;
/// The most that the length field can count.
pub const MAX_PACKET_LEN: usize = 0x7ff * FLIT;

/// Packets are whole flits.
const FLIT: usize = 8;
/// The ICRC and the tail byte.
const TRAILER_LEN: usize = 5;
/// L2 type 2 and the head flit's mark, in the second word.
const HEAD_16B: u32 = 0b110 << 29;
const L4_ETHERNET: u8 = 0x78;
const TAIL_MARK: u8 = 0x40;

/// The fields of the L2 and L4 headers. Bits beyond a field's width are not sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The sender.
    pub slid: ExtendedLid,
    /// The receiver, or a multicast group.
    pub dlid: ExtendedLid,
    /// The service class, 5 bits.
    pub sc: u8,
    /// Routing control, 3 bits.
    pub rc: u8,
    /// The partition.
    pub p_key: u16,
    /// The same for all packets of a flow, so that they take one path.
    pub entropy: u16,
    /// The virtual switch, 12 bits.
    pub switch_id: u16,
}

/// Why bytes hold no frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    /// They end too soon.
    #[error("the packet is cut short")]
    Truncated,
    /// They are some other kind of packet.
    #[error("this is not a 16B packet with an Ethernet frame")]
    Foreign,
}

/// The length of the packet that holds a frame of `frame_len` bytes.
#[inline]
pub fn packet_len(frame_len: usize) -> usize {
    frame_len.max(MIN_FRAME_LEN).saturating_add(HEADER_LEN + TRAILER_LEN + FLIT - 1) / FLIT * FLIT
}

/// The longest frame that fits in a packet of at most `packet_len` bytes.
pub fn max_frame_len(packet_len: usize) -> usize {
    (packet_len.min(MAX_PACKET_LEN) / FLIT * FLIT).saturating_sub(HEADER_LEN + TRAILER_LEN)
}

/// Writes a packet around the frame that lies at [`HEADER_LEN`] in `buffer`, and returns its
/// length. `None`, with nothing written, if `buffer` or the length field cannot hold it.
#[inline]
pub fn encapsulate(header: &Header, buffer: &mut [u8], frame_len: usize) -> Option<usize> {
    let len = packet_len(frame_len);
    let packet = buffer.get_mut(..len).filter(|_| len <= MAX_PACKET_LEN)?;
    let (head, rest) = packet.split_first_chunk_mut::<HEADER_LEN>()?;
    let (slid, dlid) = (header.slid.get(), header.dlid.get());
    let (sc, rc) = (u32::from(header.sc & 0x1f), u32::from(header.rc & 7));
    let lid_tops = (dlid >> 20) << 12 | (slid >> 20) << 8;
    let words = [
        ((len / FLIT) as u32) << 20 | slid & 0xf_ffff,
        HEAD_16B | rc << 25 | sc << 20 | dlid & 0xf_ffff,
        u32::from(header.p_key) << 16 | lid_tops | u32::from(L4_ETHERNET),
        header.entropy.into(),
        u32::from(header.switch_id & 0xfff) << 16,
    ];
    head.copy_from_slice(words.map(u32::to_le_bytes).as_flattened());
    let pad = rest.len() - TRAILER_LEN - frame_len.max(MIN_FRAME_LEN);
    // A pooled buffer's earlier contents must not leave as padding.
    rest[frame_len..].fill(0);
    *rest.last_mut()? = TAIL_MARK | pad as u8;
    Some(len)
}

/// A packet's header, and where in the packet its frame lies.
#[inline]
pub fn decapsulate(packet: &[u8]) -> Result<(Header, Range<usize>), Malformed> {
    let (head, rest) = packet.split_first_chunk::<HEADER_LEN>().ok_or(Malformed::Truncated)?;
    let [source, destination, l4, entropy, switch]: [u32; 5] =
        std::array::from_fn(|index| u32::from_le_bytes(head.as_chunks().0[index]));
    let len = (source >> 20 & 0x7ff) as usize * FLIT;
    if destination & 0b111 << 29 != HEAD_16B || l4 as u8 != L4_ETHERNET || len < packet.len() {
        return Err(Malformed::Foreign);
    }
    // Linux's driver leaves the tail's mark to the hardware, so it is not insisted on.
    let pad = rest.last().filter(|_| len == packet.len()).map(|tail| usize::from(tail & 7));
    let frame_len = pad.and_then(|pad| rest.len().checked_sub(TRAILER_LEN + pad));
    let header = Header {
        slid: ExtendedLid::from_low_bits((l4 >> 8) << 20 | source & 0xf_ffff),
        dlid: ExtendedLid::from_low_bits((l4 >> 12) << 20 | destination & 0xf_ffff),
        sc: (destination >> 20 & 0x1f) as u8,
        rc: (destination >> 25 & 7) as u8,
        p_key: (l4 >> 16) as u16,
        entropy: entropy as u16,
        switch_id: (switch >> 16 & 0xfff) as u16,
    };
    Ok((header, HEADER_LEN..HEADER_LEN + frame_len.ok_or(Malformed::Truncated)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_header(random: &mut fastrand::Rng) -> Header {
        Header {
            slid: ExtendedLid::from_low_bits(random.u32(..)),
            dlid: ExtendedLid::from_low_bits(random.u32(..)),
            sc: random.u8(..32),
            rc: random.u8(..8),
            p_key: random.u16(..),
            entropy: random.u16(..),
            switch_id: random.u16(..0x1000),
        }
    }

    #[test]
    fn every_frame_length_round_trips_with_any_header() {
        let mut random = fastrand::Rng::with_seed(16);
        let mut noise = vec![0; MAX_PACKET_LEN + FLIT];
        random.fill(&mut noise);
        let longest = max_frame_len(usize::MAX);
        for frame_len in 0..=longest {
            let (header, mut buffer) = (any_header(&mut random), noise.clone());
            let len = encapsulate(&header, &mut buffer, frame_len).unwrap();
            let end = HEADER_LEN + frame_len;
            let frame = HEADER_LEN..end.max(HEADER_LEN + MIN_FRAME_LEN);
            assert!(len.is_multiple_of(8) && (5..=12).contains(&(len - frame.end)), "{frame_len}");
            assert_eq!(decapsulate(&buffer[..len]), Ok((header, frame)));
            assert!(buffer[HEADER_LEN..end] == noise[HEADER_LEN..end], "{frame_len}");
            assert!(buffer[end..len - 1].iter().all(|&byte| byte == 0), "{frame_len}");
            assert!(buffer[len..] == noise[len..], "{frame_len}");
            assert_eq!(encapsulate(&header, &mut buffer[..len - 1], frame_len), None);
        }
        for frame_len in [longest + 1, usize::MAX] {
            assert_eq!(encapsulate(&Header::default(), &mut noise, frame_len), None);
        }
    }

    #[test]
    fn a_cut_packet_is_truncated_and_another_kind_foreign() {
        let mut buffer = [0; 96];
        assert_eq!(encapsulate(&Header::default(), &mut buffer, 60), Some(88));
        assert!((0..88).all(|len| decapsulate(&buffer[..len]) == Err(Malformed::Truncated)));
        assert_eq!(decapsulate(&buffer), Err(Malformed::Foreign));
        for (at, bit) in [(7, 0x20), (7, 0x40), (7, 0x80), (8, 0x01)] {
            let mut other = buffer;
            other[at] ^= bit;
            assert_eq!(decapsulate(&other[..88]), Err(Malformed::Foreign));
        }
        buffer[87] &= !TAIL_MARK;
        assert_eq!(decapsulate(&buffer[..88]).unwrap().1, 20..80);
    }

    #[test]
    fn no_tail_byte_puts_the_frame_outside_a_short_packet() {
        for (flits, tail) in (3..6).flat_map(|flits| (0..=255).map(move |tail| (flits, tail))) {
            let mut packet = vec![0; flits * 8];
            (packet[2], packet[7], packet[8]) = ((flits as u8) << 4, 0xc0, 0x78);
            packet[flits * 8 - 1] = tail;
            let expected = (flits * 8 - 5).checked_sub(usize::from(tail & 7));
            let end = decapsulate(&packet).ok().map(|(_, frame)| frame.end);
            assert_eq!(end, expected.filter(|&end| end >= HEADER_LEN));
        }
    }
}
