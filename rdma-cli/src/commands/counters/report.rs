//! One reading of the counters, as text and as JSON.

use std::fmt;

use serde::Serialize;

use super::read::{Reading, Sweep, error_counters};

#[derive(Serialize)]
#[serde(transparent)]
pub struct Report<'a> {
    readings: Vec<&'a Reading<'a>>,
    /// If only ports with errors are listed, how many were read in all.
    #[serde(skip)]
    out_of: Option<usize>,
}

impl<'a> Report<'a> {
    pub fn new(sweep: &'a Sweep<'a>, errors_only: bool) -> Self {
        Self {
            readings: sweep.readings.values().collect(),
            out_of: errors_only.then_some(sweep.answered),
        }
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(total) = self.out_of {
            for Reading { target, counters, .. } in &self.readings {
                writeln!(f, "{target}")?;
                for (name, value, limit) in error_counters(counters) {
                    if value > 0 {
                        writeln!(
                            f,
                            "  {name} {value}{}",
                            if value == limit { " or more" } else { "" }
                        )?;
                    }
                }
            }
            return write!(f, "{} of {total} ports have errors", self.readings.len());
        }
        for (index, Reading { target, counters, extended, .. }) in self.readings.iter().enumerate()
        {
            let gap = if index == 0 { "" } else { "\n\n" };
            write!(f, "{gap}# {target}\n{counters}")?;
            if let Some(extended) = extended {
                write!(f, "\n\n# {target}, 64-bit counters\n{extended}")?;
            }
        }
        Ok(())
    }
}
