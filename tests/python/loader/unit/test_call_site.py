from cuev.torch._shared.trainer.call_site import CallSite


class Sites:
    def __iter__(self):
        yield CallSite()


def test_sites_are_equal_only_if_the_whole_stack_is():
    def site():
        return CallSite()

    first, again = [site() for _ in range(2)]
    other = site()
    assert first == again != other


def test_a_peek_is_known_by_its_spelling():
    peek = next(iter(Sites()))
    (loop,) = Sites()
    assert (peek.is_next_of_iter, loop.is_next_of_iter) == (True, False)


def test_lines_of_any_package_of_the_loaders_do_not_count():
    def differ_in(package):
        code = compile("first = CallSite()\nsecond = CallSite()", "module", "exec")
        exec(code, module := {"__package__": package, "CallSite": CallSite})
        return module["first"] != module["second"]

    packages = "cuev.torch", "cuev.torch._dataloader", "cuev.torchlike", None
    assert [differ_in(package) for package in packages] == [False, False, True, True]
