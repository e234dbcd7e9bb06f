pub(super) fn let_the_engine_run() {}
