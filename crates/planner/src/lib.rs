//! Every decision of the operator. [`observe`] reads objects into typed views, [`plan`] decides, and [`render`] makes
//! the objects. Nothing here has a client, a clock or a runtime.

pub mod observe;
pub mod plan;
pub mod render;
