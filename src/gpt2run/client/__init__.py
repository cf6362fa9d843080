"""A caller's side of the runner, with no Flask. The routes and the commands both use it."""
