"""What the launchers in simd/simulators share: their base class, GL, displays, programs and ports."""
