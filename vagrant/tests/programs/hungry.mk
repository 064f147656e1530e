# Five steps of 600 MiB each, in a guest of 2 GiB with no swap.
STEPS := a b c d e

all: $(STEPS)

$(STEPS):
	@$(PREFIX) python3 $(dir $(MAKEFILE_LIST))work.py 600 3
