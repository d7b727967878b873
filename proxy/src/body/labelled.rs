//! Defines the enums whose variants are values of a metric's label.

/// Makes `ALL` and `label` from the variants, so that a new one cannot be missing from its series.
macro_rules! labelled {
    ($(#[$doc:meta])* enum $name:ident { $($variant:ident = $label:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $name {
            $($variant,)*
        }

        impl $name {
            pub const ALL: [Self; [$($label),*].len()] = [$(Self::$variant),*];

            pub fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)*
                }
            }
        }
    };
}

pub(crate) use labelled;
