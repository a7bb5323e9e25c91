//! Corrects the formats of unsigned integers in the OpenAPI document.

use serde_json::Value;

/// utoipa gives `u32` and `u64` signed formats, so a generated client would overflow on a uid of 2³¹ or more.
pub fn widen(part: &mut Value) {
    match part {
        Value::Array(items) => items.iter_mut().for_each(widen),
        Value::Object(fields) => {
            let is_unsigned = fields.get("minimum").and_then(Value::as_f64) == Some(0.0);
            match fields.get_mut("format").filter(|_| is_unsigned) {
                Some(format) if format == "int32" => {
                    *format = "int64".into();
                    fields.entry("maximum").or_insert(u32::MAX.into());
                }
                Some(format) if format == "int64" => *format = "uint64".into(),
                _ => fields.values_mut().for_each(widen),
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn only_unsigned_numbers_change() {
        let mut numbers = json!({"all": [
            {"format": "int32", "minimum": 0}, {"format": "int64", "minimum": 0}, {"format": "int32"},
        ]});
        super::widen(&mut numbers);
        let expected = json!([
            {"format": "int64", "minimum": 0, "maximum": u32::MAX},
            {"format": "uint64", "minimum": 0},
            {"format": "int32"},
        ]);
        assert_eq!(numbers["all"], expected);
    }
}
