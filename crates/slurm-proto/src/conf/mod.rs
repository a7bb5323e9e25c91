//! The syntax of Slurm's configuration files, and the settings that describe a node.

mod memory;
mod network;
mod nodes;
mod resources;
mod syntax;

pub use memory::MemoryRules;
pub use network::{authentication, conf_servers, controllers, listening};
pub use nodes::{Endpoint, Nodes, Shape};
pub use resources::Resource;
pub use syntax::{Document, Line, Statement, logical_lines, statements, text_of};
