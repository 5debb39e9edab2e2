# Builds the programs of the mpi stage into OUT. The stage sets the other variables.
export OMPI_CC = $(CC)
export MPICH_CC = $(CC)
export OSHMEM_CC = $(CC)
CFLAGS = -O2 -g -pthread -Wall -Wextra -Werror

$(OUT)/openshmem: override MPICC = $(OSHCC)
$(OUT)/%: %.c $(wildcard *.h ../harness/*.h)
	@mkdir -p $(@D)
	$(MPICC) $(CFLAGS) -o $@ $(filter %.c,$^) $(LDFLAGS) $(LDLIBS)

$(OUT)/communicators $(OUT)/unchanged: ../harness/cases.c
$(OUT)/collectives: ../gpu/driver_calls.c
$(OUT)/collectives: LDLIBS = -ldl
$(OUT)/ucc: LDLIBS = -lucc

$(OUT)/examples/%: $(UCX)/share/ucx/examples/%.c
	@mkdir -p $(@D)
	$(CC) -I$(UCX)/include -o $@ $< -L$(UCX)/lib -Wl,-rpath,$(UCX)/lib -lucp -lucs

# MPICH's tests, as OUT/suite/DIRECTORY/NAME. Its configure script would take longer than they do.
ifdef SUITE
SUITE_FLAGS = -O0 -w -pthread -I$(OUT)/suite/include -I$(SUITE)/include -I$(SUITE)/dtpools/include
SUITE_HAS = STDLIB_H STRING_H STDARG_H STDINT_H UNISTD_H PTHREAD_H LONG_LONG LONG_DOUBLE \
	MPI_WIN_CREATE FLOAT__COMPLEX DOUBLE__COMPLEX LONG_DOUBLE__COMPLEX _BOOL
SUITE_SUPPORT = $(addprefix $(SUITE)/util/,mtest.c mtest_common.c mtest_thread.c dtypes.c) \
	$(wildcard $(SUITE)/dtpools/src/*.c)

$(OUT)/suite/support.a:
	mkdir -p $(@D)/include
	printf '#define HAVE_%s 1\n' $(SUITE_HAS) >$(@D)/include/mpitestconf.h
	echo '#define THREAD_PACKAGE_NAME THREAD_PACKAGE_POSIX' >>$(@D)/include/mpitestconf.h
	touch $(@D)/dtpoolsconf.h
	cd $(@D) && $(MPICC) $(SUITE_FLAGS) -c $(SUITE_SUPPORT) && $(AR) rc $@ *.o

# $(call automake,DIRECTORY/NAME,SUFFIX) is NAME_SUFFIX in that directory's Makefile.am.
automake = $(filter-out $$%,$(shell sed -n 's/^$(notdir $1)_$2 *=//p' $(SUITE)/$(dir $1)Makefile.am))

$(OUT)/suite/%: | $(OUT)/suite/support.a
	@mkdir -p $(@D)
	cd $(SUITE)/$(*D) && $(MPICC) $(SUITE_FLAGS) $(if $(filter threads/%,$*),-DMTEST_USE_THREAD) \
		$(call automake,$*,CPPFLAGS) $(or $(filter %.c,$(call automake,$*,SOURCES)),$(*F).c) \
		-o $@ $| -lm $(LDFLAGS)
endif
