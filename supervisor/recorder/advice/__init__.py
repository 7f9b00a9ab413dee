"""The doctor: facts are gathered once, and each rule is a pure function of them."""
