//! One type for each kind of object, which holds either provider's and forwards calls to it.
//!
//! The methods are documented on the traits in [`api`](super::api). The `each!` macro is the
//! one place where a call is dispatched.

mod cm;
mod device;
mod work_queue;

pub(crate) use cm::{CmId, ConnectRequest, Listener};
pub(crate) use device::{
    CompletionQueue, Device, Domain, Registration, RssGroup, Subscription, Window,
};
pub(crate) use work_queue::WorkQueue;

pub(crate) enum Either<V, S> {
    Verbs(V),
    Soft(S),
}

impl<V, S> Either<V, S> {
    /// Pairs two objects of one provider.
    fn zip<'a, W, T>(&'a self, other: &'a Either<W, T>) -> Either<(&'a V, &'a W), (&'a S, &'a T)> {
        self.as_ref().zip_owned(other)
    }

    fn zip_owned<W, T>(self, other: &Either<W, T>) -> Either<(V, &W), (S, &T)> {
        match (self, other) {
            (Self::Verbs(this), Either::Verbs(other)) => Either::Verbs((this, other)),
            (Self::Soft(this), Either::Soft(other)) => Either::Soft((this, other)),
            _ => unreachable!("the caller has checked that both objects are on one device"),
        }
    }

    fn as_ref(&self) -> Either<&V, &S> {
        each!(self, this => wrap(this))
    }
}

/// Evaluates `$body` for whichever provider's object `$value` holds. In it, `P` is that provider's
/// [`Backend`](super::api::Backend), and `wrap` puts one of its objects into an [`Either`].
macro_rules! each {
    ($value:expr, $inner:pat => $body:expr) => {
        match $value {
            $crate::provider::dispatch::Either::Verbs($inner) => {
                #[allow(unused_imports)]
                use $crate::provider::{dispatch::Either::Verbs as wrap, verbs::Verbs as P};
                $body
            }
            $crate::provider::dispatch::Either::Soft($inner) => {
                #[allow(unused_imports)]
                use $crate::provider::{dispatch::Either::Soft as wrap, soft::Soft as P};
                $body
            }
        }
    };
}

/// The type that holds either provider's associated type of this name.
macro_rules! either {
    (Arc<$name:ident>) => {
        Either<std::sync::Arc<<Verbs as Backend>::$name>, std::sync::Arc<<Soft as Backend>::$name>>
    };
    ($name:ident) => { Either<<Verbs as Backend>::$name, <Soft as Backend>::$name> };
}

/// Defines methods that call the trait method of the same name on the provider's object.
macro_rules! forward {
    ($(fn $name:ident(&self $(, $argument:ident: $type:ty)*) $(-> $output:ty)?;)*) => {$(
        #[inline(always)]
        pub fn $name(&self $(, $argument: $type)*) $(-> $output)? {
            each!(self, this => this.$name($($argument),*))
        }
    )*};
}

use {each, either, forward};
