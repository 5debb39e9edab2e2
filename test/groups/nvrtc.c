/* nvrtc LIBRARY SOURCE CUBIN OPTION...: compiles with NVRTC, which has no command of its own. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

static void *library;

/* Every call of NVRTC's returns 0 if it succeeds. */
#define CALL(name, ...) ((int (*)())dlsym(library, "nvrtc" #name))(__VA_ARGS__)

int main(int argc, char **argv) {
    if (argc < 4 || !(library = dlopen(argv[1], RTLD_NOW))) return fprintf(stderr, "no NVRTC\n"), 2;
    char source[4096];
    snprintf(source, sizeof source, "#include \"%s\"\n", argv[2]);
    void *program;
    size_t size;
    if (CALL(CreateProgram, &program, source, "program", 0, NULL, NULL)) return 1;
    int failed = CALL(CompileProgram, program, argc - 4, argv + 4);
    CALL(GetProgramLogSize, program, &size);
    // A warning fails it too.
    if (failed || size > 1) {
        char *log = malloc(size);
        CALL(GetProgramLog, program, log);
        return fputs(log, stderr), 1;
    }
    CALL(GetCUBINSize, program, &size);
    char *cubin = malloc(size);
    FILE *file = fopen(argv[3], "wb");
    return CALL(GetCUBIN, program, cubin) || !file || fwrite(cubin, size, 1, file) != 1 ||
           fclose(file);
}
