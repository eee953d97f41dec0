"""What the contract's tests share: inputs, cases, an oracle and the error bounds."""
