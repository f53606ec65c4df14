"""What several test files share: oracles, generators of programs, and ways to reach a device."""
