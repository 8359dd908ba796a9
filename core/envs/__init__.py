"""Every kind of environment behind one array interface (`lanes.Envs`). `build` is the way in."""
