/* The helpers that take a format, which stable Rust cannot define. mod.rs exports them. */
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WITH_ARGUMENTS(call) \
    do { \
        va_list arguments; \
        va_start(arguments, format); \
        call; \
        va_end(arguments); \
    } while (0)

/* ucs_string_buffer_t, which lives in the caller. */
struct string_buffer {
    char *text;
    size_t length;
    size_t capacity : 63;
    uint8_t is_fixed : 1;
};

void variadic_format(char *to, size_t room, const char *format, ...)
{
    if (room > 0) {
        memset(to, 0, room);
        WITH_ARGUMENTS(vsnprintf(to, room, format, arguments));
    }
}

void variadic_append(struct string_buffer *buffer, const char *format, ...)
{
    int added;
    WITH_ARGUMENTS(added = vsnprintf(NULL, 0, format, arguments));
    if (added < 0)
        return;

    size_t wanted = buffer->length + added + 1;
    if (wanted > buffer->capacity && !buffer->is_fixed) {
        char *larger = realloc(buffer->text, 2 * wanted);
        if (larger) {
            buffer->text = larger;
            buffer->capacity = 2 * wanted;
        }
    }
    size_t room = buffer->capacity - buffer->length;
    if (room > 0) {
        WITH_ARGUMENTS(vsnprintf(buffer->text + buffer->length, room, format, arguments));
        buffer->length += (size_t)added < room ? (size_t)added : room - 1;
    }
}

/* The message is the calling program's own, and that program has checked the level. */
void variadic_log(const char *file, unsigned line, const char *function, int level, void *component,
                  const char *format, ...)
{
    char message[1024];
    (void)function, (void)level, (void)component;
    WITH_ARGUMENTS(vsnprintf(message, sizeof message, format, arguments));
    fprintf(stderr, "%s:%u: %s\n", file, line, message);
}

/* ucs_log_func_t */
typedef int (*log_handler)(const char *file, unsigned line, const char *function, int level,
                           const void *component, const char *format, va_list arguments);

/* Gives one of UCR's lines, which has no place in a source file, to a program's handler. */
int variadic_handle(log_handler handler, int level, const void *component, const char *format, ...)
{
    int answer;
    WITH_ARGUMENTS(answer = handler("ucr", 0, "", level, component, format, arguments));
    return answer;
}

/* The calling program's own assertion has failed, and it has no code to return to. */
void variadic_fatal(const char *file, unsigned line, const char *function, const char *format, ...)
{
    char message[1024];
    WITH_ARGUMENTS(vsnprintf(message, sizeof message, format, arguments));
    variadic_log(file, line, function, 0, NULL, "%s", message);
    abort();
}
