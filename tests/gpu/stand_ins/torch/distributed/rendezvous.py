def _from_variables(url, **options):
    raise NotImplementedError("a stand-in has no store of its own")


_rendezvous_handlers = dict.fromkeys(["env", "tcp", "file"], _from_variables)


def register_rendezvous_handler(scheme, handler):
    _rendezvous_handlers[scheme] = handler
