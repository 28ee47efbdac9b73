"""edgerun against its peers: interleaved, on the same inputs, once their outputs agree."""
