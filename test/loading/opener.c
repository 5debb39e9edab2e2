/* A program, or a library, that opens the libraries named in its arguments, each from within the one
 * before it, and prints the file from which the last of them gets UCX's calls.
 *
 *   opener [plain|deep|apart|closed LIBRARY]...
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#ifdef USES_UCX
const char *ucp_get_version_string(void);
#endif

static int report(void *function)
{
    char line[4096];
    Dl_info found;
    if (!dladdr(function, &found))
        return 1;
    printf("calls %s\npreload %s\n", found.dli_fname, getenv("LD_PRELOAD"));
    prctl(PR_GET_NAME, line);
    printf("name %s\n", line);
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (strchr(line, '/'))
            printf("maps %s", strchr(line, '/'));
    return fclose(maps);
}

static int open_rest(char **words)
{
#ifdef USES_UCX
    if (!*words)
        return !ucp_get_version_string() || report(ucp_get_version_string);
#endif
    int flags = RTLD_NOW | (strcmp(words[0], "deep") ? 0 : RTLD_DEEPBIND);
    void *library =
        strcmp(words[0], "apart") ? dlopen(words[1], flags) : dlmopen(LM_ID_NEWLM, words[1], flags);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    if (!strcmp(words[0], "closed"))
        return dlclose(library) || open_rest(words + 2);
    if (!words[2])
        return report(dlsym(library, "ucp_get_version_string"));
    return ((int (*)(char **))dlsym(library, "go_on"))(words + 2);
}

int go_on(char **words) { return open_rest(words); }

int main(int count, char **words) { return count < 1 || open_rest(words + 1); }
