//! Two transports that act as one. A multi-plane adapter takes SMPs on one device, the subnet
//! management interface (SMI), and all other datagrams on another, the general services interface
//! (GSI).

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::epoll;

use super::{Incoming, Transport};
use crate::error::{Error, ErrorKind, Result};
use crate::message::{Address, Class};

pub(super) struct Paired {
    gsi: Box<dyn Transport>,
    /// If the SMI could not be opened, as in a container that was not given it, only SMPs fail.
    smi: Result<Box<dyn Transport>>,
    /// An epoll instance, which is readable whenever either transport is.
    poller: OwnedFd,
}

impl Paired {
    pub fn new(gsi: Box<dyn Transport>, smi: Result<Box<dyn Transport>>) -> Result<Self> {
        let watch_both = || {
            let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for transport in std::iter::once(&gsi).chain(&smi) {
                epoll::add(
                    &poller,
                    transport,
                    epoll::EventData::new_u64(0),
                    epoll::EventFlags::IN,
                )?;
            }
            Ok(poller)
        };
        let poller = watch_both()
            .map_err(|error| Error::os(ErrorKind::Other, "poll two devices", error, ""))?;
        Ok(Self { gsi, smi, poller })
    }
}

impl Transport for Paired {
    fn send(
        &mut self,
        class: Class,
        to: &Address,
        datagram: &[u8],
        timeout: Option<Duration>,
    ) -> Result<()> {
        let transport = match &mut self.smi {
            _ if !class.is_smp() => &mut self.gsi,
            Ok(smi) => smi,
            Err(error) => return Err(error.clone()),
        };
        transport.send(class, to, datagram, timeout)
    }

    fn receive(&mut self) -> Result<Option<Incoming>> {
        match (self.gsi.receive()?, &mut self.smi) {
            (None, Ok(smi)) => smi.receive(),
            (incoming, _) => Ok(incoming),
        }
    }
}

impl AsFd for Paired {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use rdma_core::Lid;

    use super::*;
    use crate::transport::Socket;

    /// Sends the class's number, and reports each byte that it receives as the id of a lost request.
    struct Device(UnixDatagram);

    impl Transport for Device {
        fn send(&mut self, class: Class, _: &Address, _: &[u8], _: Option<Duration>) -> Result<()> {
            self.0.send(&[class.id]).unwrap();
            Ok(())
        }

        fn receive(&mut self) -> Result<Option<Incoming>> {
            let mut byte = [0];
            Ok(self.0.recv(&mut byte).ok().map(|_| Incoming::Lost(byte[0].into())))
        }
    }

    impl AsFd for Device {
        fn as_fd(&self) -> BorrowedFd<'_> {
            self.0.as_fd()
        }
    }

    fn device() -> (Box<dyn Transport>, UnixDatagram) {
        let (near, far) = UnixDatagram::pair().unwrap();
        [&near, &far].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
        (Box::new(Device(near)), far)
    }

    #[tokio::test]
    async fn each_class_leaves_by_its_own_device_and_either_device_wakes_the_reader() {
        let ((gsi, general), (smi, smps)) = (device(), device());
        let mut socket = Socket::new(Box::new(Paired::new(gsi, Ok(smi)).unwrap())).unwrap();
        for (class, far) in [
            (Class::DIRECTED_ROUTE, &smps),
            (Class::SUBNET_MANAGEMENT, &smps),
            (Class::SUBNET_ADMINISTRATION, &general),
            (Class::PERFORMANCE, &general),
        ] {
            socket.transport.send(class, &Lid::new(1).into(), &[], None).unwrap();
            let echo = async {
                tokio::task::yield_now().await;
                let mut byte = [0];
                far.recv(&mut byte).unwrap();
                far.send(&byte).unwrap();
            };
            let (incoming, ()) = tokio::join!(socket.receive(), echo);
            assert!(matches!(incoming, Ok(Incoming::Lost(id)) if id == class.id.into()));
        }
    }

    #[test]
    fn without_the_smi_only_smps_fail() {
        let (gsi, _general) = device();
        let denied = Error::new(ErrorKind::PermissionDenied, "no");
        let mut paired = Paired::new(gsi, Err(denied)).unwrap();
        let mut send = |class| paired.send(class, &Lid::new(1).into(), &[], None);
        send(Class::SUBNET_ADMINISTRATION).unwrap();
        assert_eq!(send(Class::DIRECTED_ROUTE).unwrap_err().kind(), ErrorKind::PermissionDenied);
    }
}
