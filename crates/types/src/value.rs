//! Parsing and serde helpers for the types that are written as text, such as `1.5G` and `2h30m`.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::de::{self, Deserialize, Deserializer, Visitor};
use utoipa::openapi::schema::{ObjectBuilder, SchemaType, Type};
use utoipa::openapi::{RefOr, Schema};

/// A value that could not be read, and how to write it instead.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{value:?} is not {kind}: {fix}")]
pub struct BadValue {
    value: String,
    kind: &'static str,
    fix: String,
}

impl BadValue {
    pub(super) fn new(value: &str, kind: &'static str, fix: impl Into<String>) -> Self {
        Self { value: value.chars().take(60).collect(), kind, fix: fix.into() }
    }
}

/// Reads a decimal such as `1.5` and multiplies it by `scale` exactly, rounding up.
pub(super) fn scaled_decimal(text: &str, scale: u64) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = format!("{whole}{fraction}");
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let product = digits.parse::<u128>().ok()?.checked_mul(scale.into())?;
    product.div_ceil(divisor).try_into().ok()
}

/// Splits `1.5 GiB` into `1.5` and `GiB`.
pub(super) fn split_number(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..end], text[end..].trim_start())
}

/// Reads a string or a number through `FromStr`, so that a file and an option agree.
pub(super) fn deserialize_text<'de, D, T>(input: D, example: &'static str) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = BadValue>,
{
    struct Text<T>(&'static str, PhantomData<T>);

    impl<T: FromStr<Err = BadValue>> Visitor<'_> for Text<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            write!(f, "a value such as {:?}", self.0)
        }
        fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
            text.parse().map_err(E::custom)
        }
        fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
        fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
        fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    input.deserialize_any(Text(example, PhantomData))
}

/// A whole number, which a template or a spreadsheet may have written as `"4"` or `4.0`.
pub(super) struct Count(u32);

impl FromStr for Count {
    type Err = BadValue;

    fn from_str(text: &str) -> Result<Self, BadValue> {
        let fix = "write a whole number, such as 4";
        text.trim().parse().map(Self).map_err(|_| BadValue::new(text, "a count", fix))
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        deserialize_text(input, "4")
    }
}

impl utoipa::PartialSchema for Count {
    fn schema() -> RefOr<Schema> {
        ObjectBuilder::new()
            .schema_type(SchemaType::from_iter([Type::Integer, Type::String]))
            .description(Some("A whole number, with or without quotes."))
            .minimum(Some(0))
            .maximum(Some(u32::MAX))
            .examples([4])
            .into()
    }
}

impl utoipa::ToSchema for Count {}

pub(super) fn optional_count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    Ok(Option::<Count>::deserialize(input)?.map(|count| count.0))
}

/// Gives a type with `FromStr` its serde forms and its OpenAPI schema.
/// It is written as `$write` returns it, which must read back as the same value.
macro_rules! text_value {
    ($type:ty, $example:literal, $description:literal, $write:expr) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                ($write)(self).serialize(output)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                super::value::deserialize_text(input, $example)
            }
        }

        impl utoipa::PartialSchema for $type {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                use utoipa::openapi::schema::{ObjectBuilder, SchemaType, Type};
                ObjectBuilder::new()
                    .schema_type(SchemaType::from_iter([Type::String, Type::Number]))
                    .description(Some($description))
                    .examples([$example])
                    .into()
            }
        }

        impl utoipa::ToSchema for $type {}
    };
}
pub(super) use text_value;

/// Shows an enum under its JSON name, so that people and programs see the same word.
macro_rules! display_as_json {
    ($type:ty) => {
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.serialize(f)
            }
        }
    };
}
pub(super) use display_as_json;
