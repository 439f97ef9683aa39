//! Subscriptions.

use rdma_mad::attributes::{InformInfo, Notice, TrapNumber};
use rdma_mad::{ErrorKind, Subscription};
use rdma_tests::{Subnet, run};

pub async fn next(subscription: &mut Subscription) -> (TrapNumber, String) {
    let notice: Notice = subscription.recv().await.unwrap().unwrap();
    (notice.trap(), notice.subject_gid().unwrap().to_string())
}

#[test]
#[ignore = "needs ibsim and OpenSM"]
fn unlinking_and_relinking_a_node_deliver_its_notices() {
    run(async {
        let subnet = Subnet::start(&[]);
        let client = subnet.client().await;
        let (gone, back) = (TrapNumber::OUT_OF_SERVICE, TrapNumber::IN_SERVICE);
        let h4 = "fe80::10:7";
        let mut departures = client.subscribe(InformInfo::trap(gone)).await.unwrap();
        let mut arrivals = client.subscribe(InformInfo::trap(back)).await.unwrap();
        subnet.console(r#"Unlink "h3""#);
        assert_eq!(next(&mut departures).await, (gone, "fe80::10:5".into()));

        let about_h4 = InformInfo::all().about(h4.parse().unwrap());
        let mut about_h4 = client.subscribe(about_h4).await.unwrap();
        subnet.console(r#"Unlink "h4""#);
        assert_eq!(next(&mut departures).await, (gone, h4.into()));
        subnet.console(r#"ReLink "h4""#);
        assert_eq!(next(&mut arrivals).await, (back, h4.into()));
        assert_eq!([next(&mut about_h4).await.0, next(&mut about_h4).await.0], [gone, back]);

        let second = subnet.client().await;
        let refusal = second.subscribe(InformInfo::all()).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InUse);
        assert!(subnet.run("saquery", "IIR").contains("InformInfoRecord"));
        client.close().await;
        second.close().await;
        assert_eq!((subnet.run("saquery", "IIR").as_str(), subnet.slots_taken()), ("", 1));
    });
}
