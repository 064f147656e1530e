# COUNT real compiles, with whichever c++ is on PATH.
OBJECTS := $(addsuffix .o,$(shell seq $(COUNT)))

all: $(OBJECTS)

$(OBJECTS):
	@echo 'int f();' | c++ -include array -x c++ -c - -o $@.new && mv $@.new $@
