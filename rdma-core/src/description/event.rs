//! What happens to a device outside any operation.

/// Something that happened to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_async_event")]
pub enum DeviceEvent {
    /// The port with this number became active. Some devices say so twice.
    PortUp(u8),
    /// The port lost its link.
    PortDown(u8),
    /// The port's GID table changed.
    GidsChanged(u8),
    /// The port's LID, partitions or subnet manager changed.
    PortReconfigured(u8),
    /// The queue pair with this number failed, and may have no operation to say so: it refused a
    /// peer's request, or it shares its receives. Soft-RoCE reports only the latter.
    QueuePairFailed(u32),
    /// A shared receive queue or a work queue failed.
    ReceiveQueueFailed,
    /// A completion queue failed.
    CompletionQueueFailed,
    /// The device failed or was removed. No event follows.
    DeviceLost,
    /// Events were dropped here, because 1,024 had not been taken.
    Overflowed,
}
