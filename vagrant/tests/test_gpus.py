def test_the_service_may_open_and_make_devices_and_can_run_its_helper(guest):
    assert guest.service("DevicePolicy") == "auto" and not guest.service("DeviceAllow")
    assert "cap_mknod" in guest.service("CapabilityBoundingSet")
    # Only the helper can give this answer. If the unit's sandbox stopped it, it would have "died".
    status, output = guest.log_in().attempt("governor run --gpus 1 true")
    assert status == 125 and "no NVIDIA driver" in output
