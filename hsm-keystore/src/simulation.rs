pub(crate) fn now() -> Option<crate::Moment> {
    None
}
