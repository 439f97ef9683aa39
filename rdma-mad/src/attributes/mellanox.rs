//! Mellanox's extension of PortInfo. It alone tells FDR10 from QDR, since FDR10 is not in the
//! specification.

use super::field::Value;
use super::{Attribute, NodeInfo, layout};
use crate::error::Result;

const BULL: u32 = 0x119f;
const SUPPORTED_SPEEDS_AT: usize = 7;
const ACTIVE_SPEED_AT: usize = 15;
const FDR10: u8 = 1;

#[derive(Clone, Debug)]
pub(crate) struct MellanoxPortInfo([u8; Self::LEN]);

impl MellanoxPortInfo {
    /// Whether the node's model may have the attribute: SwitchX to Quantum, ConnectX-3 to
    /// ConnectX-6, BlueField, and Bull's versions of them. Others are not asked, because the
    /// attribute's number may mean something else to them.
    pub fn is_known_to(node: &NodeInfo) -> bool {
        let is_switch = matches!(
            node.device_id(),
            0xc738..=0xc73b | 0xc839 | 0xcb20 | 0xcf08 | 0xcf09 | 0xd2f0
        );
        let is_adapter = matches!(node.device_id(), 0x1003..=0x101b | 0xa2d2);
        is_switch || is_adapter || node.vendor_id() == BULL
    }

    pub fn supports_fdr10(&self) -> bool {
        self.0[SUPPORTED_SPEEDS_AT] & FDR10 != 0
    }

    pub fn is_fdr10_active(&self) -> bool {
        self.0[ACTIVE_SPEED_AT] & FDR10 != 0
    }
}

impl Attribute for MellanoxPortInfo {
    const ID: u16 = 0xff90;
    const NAME: &str = "MlnxExtPortInfo";
    const LEN: usize = 16;

    fn parse(bytes: &[u8]) -> Result<Self> {
        layout::leading(Self::NAME, bytes).map(Self)
    }

    fn fields(&self) -> Vec<(&'static str, Value)> {
        vec![
            ("fdr10_supported", Value::Flag(self.supports_fdr10())),
            ("fdr10_active", Value::Flag(self.is_fdr10_active())),
        ]
    }
}
