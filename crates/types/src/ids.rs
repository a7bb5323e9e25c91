//! Newtypes for job, step and user ids.

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($number:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        #[serde(transparent)]
        pub struct $name(pub $number);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = std::num::ParseIntError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.trim().parse().map(Self)
            }
        }
    };
}
pub(super) use id;

id! {
    /// A job's number. A node never uses one twice.
    JobId(u64)
}

id! {
    /// A step's number within its job. The main step is 0.
    StepId(u32)
}

id! {
    /// A Unix user id.
    Uid(u32)
}

impl StepId {
    pub const MAIN: Self = Self(0);
    /// In a job that a controller assigned, step ids below this are reserved for the controller.
    pub const FIRST_UNASSIGNED: Self = Self(1 << 31);
}

impl Uid {
    pub const ROOT: Self = Self(0);
}
