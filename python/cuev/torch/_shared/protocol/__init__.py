"""What a shared loader's server and its trainers tell each other.

Each side keeps its whole state in a `latest` channel of its own, so that neither waits for the other to read it, and
a death shows at once. The server's has the loader's name. A trainer's is named for the first free trainer index. The
server makes the first of those channels itself, so that it hears even of a trainer that dies at once.

An epoch begins when any trainer asks for it. Its first batch waits in a `latest` channel, where each trainer takes it
in its own time, and as often as it peeks. The rest follows once each has asked for the second batch, or left the epoch.

The rest travels in segments. A segment is a run of batches through one host channel, and a GPU channel if any trainer
shares the server's GPU, which all of an epoch's trainers join before anything is sent. An epoch needs another segment
when the batches outgrow their slots, when a trainer joins an endless one, and after an eviction, so that the evicted
trainer's slots are never written again.
"""
