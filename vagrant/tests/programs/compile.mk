# COUNT real compiles, with whichever c++ is on PATH.
CXX := c++
OBJECTS := $(addsuffix .o,$(shell seq $(COUNT)))

all: $(OBJECTS)

$(OBJECTS):
	@echo 'int f();' | $(CXX) -include array -x c++ -c - -o $@.new && mv $@.new $@
