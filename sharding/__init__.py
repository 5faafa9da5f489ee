"""Start-up on the devices, the mesh, and regex rules that become shardings."""
