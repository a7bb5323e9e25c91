//! Converts between Rust values and Lua values.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use mlua::{Error, Lua, Result, Table, Value};

use jobfence_types::OsText;

pub trait LuaValue: Default {
    fn to_lua(&self, lua: &Lua) -> Result<Value>;

    fn from_given(value: Value, lua: &Lua) -> Result<Self>;

    /// Converts a field's value. Nil gives the default, and an error message starts with `name`.
    fn from_field(name: &str, value: Value, lua: &Lua) -> Result<Self> {
        if value.is_nil() {
            return Ok(Self::default());
        }
        Self::from_given(value, lua).map_err(|error| match error {
            Error::RuntimeError(problem) if problem.starts_with(' ') => {
                Error::runtime(format!("{name}{problem}"))
            }
            Error::RuntimeError(inner) => Error::runtime(format!("{name}.{inner}")),
            other => other,
        })
    }
}

pub trait Record: LuaValue {
    /// `None` if there is no such field.
    fn field(&self, name: &str, lua: &Lua) -> Option<Result<Value>>;

    fn set_field(&mut self, name: &str, value: Value, lua: &Lua) -> Option<Result<()>>;
}

/// Declares a struct that is sent to the helper as JSON, and appears in Lua as a table.
macro_rules! record {
    ($record:ident { $($field:ident: $type:ty,)* }) => {
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        pub struct $record {
            $(pub $field: $type,)*
        }

        const _: () = {
            use mlua::{Lua, Result, Value};
            use super::values::{LuaValue, Record, key, table};

            impl LuaValue for $record {
                fn to_lua(&self, lua: &Lua) -> Result<Value> {
                    let fields = [$((key(stringify!($field)), self.$field.to_lua(lua)?),)*];
                    lua.create_table_from(fields).map(Value::Table)
                }

                fn from_given(value: Value, lua: &Lua) -> Result<Self> {
                    let table = table(value)?;
                    Ok(Self {$($field: {
                        let name = key(stringify!($field));
                        LuaValue::from_field(name, table.get(name)?, lua)?
                    },)*})
                }
            }

            impl Record for $record {
                fn field(&self, name: &str, lua: &Lua) -> Option<Result<Value>> {
                    $(if name == key(stringify!($field)) {
                        return Some(self.$field.to_lua(lua));
                    })*
                    None
                }

                fn set_field(&mut self, name: &str, value: Value, lua: &Lua) -> Option<Result<()>> {
                    $(if name == key(stringify!($field)) {
                        let value = LuaValue::from_field(name, value, lua);
                        return Some(value.map(|value| self.$field = value));
                    })*
                    None
                }
            }
        };
    };
}
pub(super) use record;

/// A field's Lua key. `type` is a keyword in Rust, so that field is spelt `r#type`.
pub fn key(field: &'static str) -> &'static str {
    if field == "r#type" { "type" } else { field }
}

/// A type error. Its leading space signals to `from_field` that the field path ends here.
fn mismatch(wanted: &str, given: &Value) -> Error {
    let given = match given {
        Value::Integer(number) => number.to_string(),
        Value::Number(number) => number.to_string(),
        other => format!("a {}", other.type_name()),
    };
    Error::runtime(format!(" must be {wanted}, not {given}"))
}

pub fn table(value: Value) -> Result<Table> {
    match value {
        Value::Table(table) => Ok(table),
        other => Err(mismatch("a table", &other)),
    }
}

impl LuaValue for bool {
    fn to_lua(&self, _: &Lua) -> Result<Value> {
        Ok(Value::Boolean(*self))
    }

    fn from_given(value: Value, _: &Lua) -> Result<Self> {
        value.as_boolean().ok_or_else(|| mismatch("true or false", &value))
    }
}

macro_rules! whole_numbers {
    ($($type:ty),*) => {$(
        impl LuaValue for $type {
            fn to_lua(&self, _: &Lua) -> Result<Value> {
                Ok(Value::Integer(i128::from(*self).try_into().unwrap_or(i64::MAX)))
            }

            fn from_given(value: Value, lua: &Lua) -> Result<Self> {
                // Floats are accepted and rounded up, since `/` in Lua always gives a float.
                let whole = value.as_number().map_or(value.clone(), |n| Value::Number(n.ceil()));
                let number = lua.coerce_integer(whole)?.and_then(|n| i128::from(n).try_into().ok());
                let wanted = || format!("a number from {} to {}", Self::MIN, Self::MAX);
                number.ok_or_else(|| mismatch(&wanted(), &value))
            }
        }
    )*};
}
whole_numbers!(u32, u64, i64);

impl LuaValue for OsText {
    fn to_lua(&self, lua: &Lua) -> Result<Value> {
        lua.create_string(self.as_bytes()).map(Value::String)
    }

    fn from_given(value: Value, lua: &Lua) -> Result<Self> {
        let text = lua.coerce_string(value.clone())?.ok_or_else(|| mismatch("a string", &value))?;
        Ok(OsStr::from_bytes(&text.as_bytes()).into())
    }
}

impl LuaValue for String {
    fn to_lua(&self, lua: &Lua) -> Result<Value> {
        lua.create_string(self).map(Value::String)
    }

    /// Decodes lossily, since `string.sub` may have split a UTF-8 character.
    fn from_given(value: Value, lua: &Lua) -> Result<Self> {
        Ok(OsText::from_given(value, lua)?.0.to_string_lossy().into_owned())
    }
}

impl<T: LuaValue> LuaValue for Vec<T> {
    fn to_lua(&self, lua: &Lua) -> Result<Value> {
        let items = self.iter().map(|item| item.to_lua(lua)).collect::<Result<Vec<_>>>()?;
        lua.create_sequence_from(items).map(Value::Table)
    }

    fn from_given(value: Value, lua: &Lua) -> Result<Self> {
        table(value)?.sequence_values().map(|item| T::from_given(item?, lua)).collect()
    }
}

impl<T: LuaValue> LuaValue for BTreeMap<String, T> {
    fn to_lua(&self, lua: &Lua) -> Result<Value> {
        let table = lua.create_table()?;
        self.iter().try_for_each(|(name, item)| table.raw_set(name.as_str(), item.to_lua(lua)?))?;
        Ok(Value::Table(table))
    }

    fn from_given(value: Value, lua: &Lua) -> Result<Self> {
        let entry = |pair: Result<(Value, Value)>| {
            let (name, item) = pair?;
            let name = String::from_given(name, lua)?;
            T::from_field(&name, item, lua).map(|item| (name, item))
        };
        table(value)?.pairs().map(entry).collect()
    }
}
