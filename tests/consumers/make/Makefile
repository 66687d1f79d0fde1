include ../third_party/bnorm/packaging/bnorm.mk

example: ../example.c $(BNORM_LIB)
	$(CC) $(BNORM_CPPFLAGS) $(CFLAGS) -o $@ $^ -lm
