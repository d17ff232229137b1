from harness.conformance import make_test

test_numpy = make_test("numpy")
