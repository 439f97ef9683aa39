//! Generates the gRPC example's client and server. Described here, the service needs no `protoc`.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = |name: &str, route: &str| {
        Method::builder()
            .name(name)
            .route_name(route)
            .input_type("crate::Note")
            .output_type("crate::Note")
            .codec_path("tonic_prost::ProstCodec")
    };
    let service = Service::builder()
        .package("example")
        .name("Shouter")
        .method(method("shout", "Shout").build())
        .method(method("shout_all", "ShoutAll").client_streaming().server_streaming().build())
        .build();
    Builder::new().compile(&[service]);
    println!("cargo::rerun-if-changed=build.rs");
}
