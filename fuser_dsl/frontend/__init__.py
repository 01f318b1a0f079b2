"""The handles and ops that users hold. They build the immutable math and schedules."""
