# Builds the benchmark over each link. contrib/compare runs this, and sets OUT, MPI and UCX.
CFLAGS = -O2 -g -D_GNU_SOURCE -Wall -Wextra -Werror
BASE = measure.c buffer.c bench.h
SOURCES = $(filter %.c,$^)
MPICC = OMPI_CC=$(CC) $(MPI)/bin/mpicc

$(OUT)/mpi: patterns.c link_mpi.c $(BASE)
	$(MPICC) $(CFLAGS) -o $@ $(SOURCES) -ldl

$(OUT)/collectives $(OUT)/features: $(OUT)/%: %.c link_mpi.c $(BASE)
	$(MPICC) $(CFLAGS) -o $@ $(SOURCES) -ldl

$(OUT)/full_host: ../mpi/full_host.c ../mpi/ranks.h
	$(MPICC) $(filter-out -D_GNU_SOURCE,$(CFLAGS)) -o $@ $<

# No run path: the library is chosen when the program is started.
$(OUT)/ucp: patterns.c link_ucp.c pair.c $(BASE)
	$(CC) $(CFLAGS) -isystem $(UCX)/include -o $@ $(SOURCES) -L$(UCX)/lib -lucp -lucs -ldl

$(OUT)/%: patterns.c link_%.c floor.c pair.c $(BASE)
	$(CC) $(CFLAGS) -o $@ $(SOURCES) -ldl

$(OUT)/short_path: short_path.c bench.h
	$(CC) $(CFLAGS) -isystem $(UCX)/include -o $@ $(SOURCES) -L$(UCX)/lib -lucp -lucs
