//! Ethernet over the fabric, modelled on Omni-Path's virtual NIC (VNIC).
//!
//! A [`Vnic`] runs one [`VnicPort`] for each virtual switch, on a shared [`Carrier`]. The carrier
//! moves the packets, and is the only part that depends on the hardware. [`DatagramCarrier`] works
//! on any device that has datagram queue pairs. With the feature `tap`, a `Tap` turns a port into a
//! network interface of the host.
//!
//! # Examples
//!
//! ```
//! use rdma_async::Device;
//! use rdma_async::vnic::{CarrierOptions, DatagramCarrier, Peers, PortConfig, Vnic};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> rdma_async::Result<()> {
//! let (device, options) = (Device::open("soft")?, CarrierOptions::new());
//! let (one, two) = ("1".parse()?, "2".parse()?);
//! let far = DatagramCarrier::open(&device, &options, &Peers::new()).await?;
//! let near = DatagramCarrier::open(&device, &options, &Peers::new().peer(two, far.address())).await?;
//! let near = Vnic::new(near, [PortConfig::new(one, 7)])?;
//! let far = Vnic::new(far, [PortConfig::new(two, 7)])?;
//!
//! let mut frame = near.ports()[0].frame().await?;
//! frame.copy_from(&[0xff; 100])?;
//! near.ports()[0].send(frame).await?;
//! assert_eq!(*far.ports()[0].recv().await?, [0xff; 100]);
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

mod carrier;
mod datagrams;
mod dispatch;
mod frame;
mod peers;
mod port;
#[cfg(feature = "tap")]
mod tap;

pub use carrier::Carrier;
pub use datagrams::{CarrierOptions, DatagramCarrier};
pub use dispatch::Vnic;
pub use frame::Frame;
pub use peers::Peers;
pub use port::VnicPort;
pub use rdma_core::vnic::*;
#[cfg(feature = "tap")]
pub use tap::Tap;
