"""What scripts/check-systemd and scripts/check-image run. pytest collects none of it."""
