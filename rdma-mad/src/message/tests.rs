use rdma_core::Lid;

use super::*;
use crate::error::ErrorKind;

fn to_lid(request: &Request) -> crate::Result<Vec<u8>> {
    request.encode(&Lid::new(3).into())
}

fn received(request: &Request) -> Message {
    Message::new(to_lid(request).unwrap(), Lid::new(9).into()).unwrap()
}

#[test]
fn an_smp_on_a_directed_route_has_its_hops_and_permissive_lids() {
    let route: DirectedRoute = " 0, 1,36\r\n".parse().unwrap();
    assert_eq!(route.to_string(), "0,1,36");
    let request = Request::new(Class::SUBNET_MANAGEMENT, Method::GET, 0x15)
        .modifier(7)
        .class_header([0xaa; 8]);
    let mut expected = [0; 256];
    expected[..8].copy_from_slice(&[1, 0x81, 1, 1, 0, 0, 0, 2]);
    expected[16..24].copy_from_slice(&[0, 0x15, 0, 0, 0, 0, 0, 7]);
    expected[24..32].fill(0xaa);
    expected[32..36].fill(0xff);
    expected[128..131].copy_from_slice(&[0, 1, 36]);
    assert_eq!(request.encode(&route.into()).unwrap(), expected);
}

#[test]
fn a_route_starts_with_zero_and_has_at_most_63_hops() {
    let with_hops = |count| format!("0{}", ",1".repeat(count)).parse::<DirectedRoute>();
    assert_eq!(with_hops(63).unwrap().ports().len(), 63);
    assert!(with_hops(64).unwrap_err().to_string().contains("63 hops"));
    for text in ["", "1,2", "0,", "0,256", "0;1"] {
        assert!(text.parse::<DirectedRoute>().is_err(), "{text}");
    }
}

#[test]
fn a_vendor_request_carries_its_oui_and_on_omni_path_more_data() {
    let class = Class::new(0x34, 0x80).with_oui(0x00_066a).with_base_version(0x80);
    let bytes = to_lid(&Request::new(class, Method::SET, 0x12).data([7; 2008])).unwrap();
    assert_eq!(bytes[..4], [0x80, 0x34, 0x80, 2]);
    assert_eq!((&bytes[36..41], bytes.len()), (&[0, 0, 0x06, 0x6a, 7][..], 2048));
}

#[test]
fn a_request_that_cannot_be_sent_says_why() {
    let get = |class| Request::new(class, Method::GET, 1);
    let sa = || get(Class::SUBNET_ADMINISTRATION);
    for (outcome, reason) in [
        (to_lid(&sa().data([0; 201])), "holds 200 bytes"),
        (to_lid(&get(Class::SUBNET_MANAGEMENT).data([0; 65])), "holds 64 bytes"),
        (to_lid(&sa().class_header([0; 33])), "has 32 bytes"),
        (to_lid(&sa().class_header([1, 1, 1])), "RMPP"),
        (to_lid(&Request::new(Class::PERFORMANCE, Method::from_code(0x81), 1)), "a response"),
        (to_lid(&get(Class::DIRECTED_ROUTE)), "needs a directed route"),
        (sa().encode(&DirectedRoute::local().into()), "SMPs"),
        (sa().encode(&Lid::new(0).into()), "LID 0"),
        (sa().encode(&Lid::new(0xc000).into()), "LID 49152"),
    ] {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn a_reply_keeps_the_requests_headers_but_not_its_key() {
    let request = received(&Request::sa(Method::SET, 0x31, u64::MAX, 0x47, &[1; 200]));
    let mut expected = [0; 256];
    expected[..6].copy_from_slice(&[1, 3, 2, 0x81, 2, 0]);
    (expected[17], expected[55], expected[56]) = (0x31, 0x47, 9);
    assert_eq!(Reply::new([9]).status(0x200).encode(&request).unwrap(), expected);
    assert!(Reply::new([0; 201]).encode(&request).is_err());
}

#[test]
fn a_table_pads_its_records_to_whole_words() {
    let request = received(&Request::sa(Method::GET_TABLE, 0x20, 0, 0, &[]));
    let bytes = Reply::table(&[[1; 6], [2; 6]]).encode(&request).unwrap();
    let table = Message::new(bytes, request.source()).unwrap();
    assert_eq!((table.method().code(), table.is_rmpp(), table.stride()), (0x92, true, Some(8)));
    assert_eq!(table.data(), [1, 1, 1, 1, 1, 1, 0, 0, 2, 2, 2, 2, 2, 2, 0, 0]);
    let counters = received(&Request::new(Class::PERFORMANCE, Method::GET, 1));
    assert!(Reply::table(&[[1]]).encode(&counters).is_err());
}
