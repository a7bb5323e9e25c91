//! Exposes `job_desc` to Lua. Each assignment is validated immediately, so that an error names its line.

use mlua::{Error, Lua, MetaMethod, Result, Table, UserData, UserDataMethods, Value};

use super::super::records::JobDesc;
use super::super::values::{LuaValue, Record, table};

#[derive(Clone)]
pub struct Editable {
    /// The original values, without the environment. Used only to detect what an assignment would change.
    given: JobDesc,
    fields: Table,
}

impl Editable {
    pub fn new(mut given: JobDesc, lua: &Lua) -> Result<Self> {
        let fields = table(given.to_lua(lua)?)?;
        given.env.clear();
        Ok(Self { given, fields })
    }

    pub fn read(&self, lua: &Lua) -> Result<JobDesc> {
        JobDesc::from_field("job_desc", Value::Table(self.fields.clone()), lua)
    }

    fn assign(&self, name: &str, value: Value, lua: &Lua) -> Result<()> {
        let unknown = || Error::runtime(format!("job_desc has no field {name:?}"));
        let mut trial = self.given.clone();
        trial.set_field(name, value.clone(), lua).ok_or_else(unknown)??;
        if let Some(field) = self.given.forbidden_change(&trial) {
            return Err(Error::runtime(format!("job_desc.{field} cannot be changed")));
        }
        // A table is kept by reference, so the script can fill it later. Other values are stored as converted.
        let kept =
            if value.is_table() { value } else { trial.field(name, lua).ok_or_else(unknown)?? };
        self.fields.raw_set(name, kept)
    }
}

impl UserData for Editable {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_meta_method(MetaMethod::Index, |_, job, name: Value| {
            job.fields.raw_get::<Value>(name)
        });
        methods
            .add_meta_method(MetaMethod::NewIndex, |lua, job, (name, value): (String, Value)| {
                job.assign(&name, value, lua)
            });
        methods.add_meta_method(MetaMethod::Pairs, |lua, job, ()| {
            let mut fields = job.fields.pairs().collect::<Result<Vec<(Value, Value)>>>()?;
            lua.create_function_mut(move |_, ()| Ok(fields.pop().unwrap_or_default()))
        });
    }
}
