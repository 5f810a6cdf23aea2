"""What the tests share: right answers, operands and ways of watching a call. It holds no test."""
