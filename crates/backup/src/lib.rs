//! Backups in object stores: their [`format`], the [`store`], and the [`history`] that decides what to restore or drop.

pub mod format;
pub mod history;
pub mod store;
pub mod wal;
