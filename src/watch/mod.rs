//! Follows VRAM over time, and raises the alarm.

/// The `[watch]` section of the config, alerts included.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// Watch during a launch.
    pub enabled: bool,
}

impl Config {
    /// The lowest threshold in force during a launch, as a share of a GPU's total memory.
    pub fn ceiling(&self) -> Option<f64> {
        None
    }
}
