// Stands in for a server. `fake_tool.rs` lists its steps, and reads what it records under $FAKE_HOME/fake.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

extern char **environ;
static char folder[2048];
static char **arguments;
static int events, listener;
static volatile sig_atomic_t signals_caught;

static int open_in_folder(int flags, const char *format, ...) {
    char name[256], path[4096];
    va_list values;
    va_start(values, format);
    vsnprintf(name, sizeof name, format, values);
    va_end(values);
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return open(path, flags | O_CLOEXEC, 0644);
}

static void copy(int from, int to) {
    char chunk[4096];
    for (ssize_t length; (length = read(from, chunk, sizeof chunk)) > 0;)
        if (write(to, chunk, length) < 0) return;
}

// One write, and no call that a signal handler may not make.
static void record(const char *event, long number) {
    char line[64], *at = line + sizeof line;
    *--at = '\n';
    do *--at = '0' + number % 10; while (number /= 10);
    *--at = ' ';
    at -= strlen(event);
    memcpy(at, event, strlen(event));
    if (write(events, at, line + sizeof line - at) < 0) _exit(99);
}

static void on_signal(int number) { record("signal", number), signals_caught++; }
static void on_worker_signal(int number) { record("worker-signal", number); }

static void save_words(int file, char **words) {
    for (; *words; words++) dprintf(file, "%s%c", *words, 0);
    close(file);
}

// Returns how many runs came before this one.
static int record_run(char **argv) {
    int run = 0, file;
    while ((file = open_in_folder(O_WRONLY | O_CREAT | O_EXCL, "%d.args", run)) < 0)
        if (++run > 10000) exit(99);
    save_words(file, argv);
    save_words(open_in_folder(O_WRONLY | O_CREAT, "%d.env", run), environ);
    record("start", getpid());
    return run;
}

static void linger(void) {
    // A test that fails must not leave us behind for good.
    for (unsigned left = 120; left;) left = sleep(left);
    _exit(98);
}

static void start_worker(const char *kind) {
    int gate[2];
    char none;
    if (pipe(gate)) exit(99);
    if (fork() == 0) {
        if (strstr(kind, "detached")) {
            setsid();
            if (fork()) _exit(0);
        }
        for (int number = 1; number < 32; number++) signal(number, SIG_DFL);
        if (strstr(kind, "stubborn")) {
            signal(SIGTERM, on_worker_signal), signal(SIGINT, on_worker_signal), signal(SIGHUP, on_worker_signal);
        }
        record("worker", getpid());
        close(gate[1]);
        linger();
    }
    close(gate[1]);
    if (read(gate[0], &none, 1)) exit(99);
    close(gate[0]);
}

static int allocate(size_t mib) {
    int (*cuda_malloc)(void **, size_t) = dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), "cudaMalloc");
    void *memory;
    if (cuda_malloc(&memory, mib << 20) == 0) return 1;
    dprintf(2, "allocating %zu.00 MiB on device 0: cudaMalloc failed: out of memory\n", mib);
    return 0;
}

static const char *option(const char *name, const char *otherwise) {
    for (char **word = arguments; word[0] && word[1]; word++)
        if (strcmp(*word, name) == 0) otherwise = word[1];
    return otherwise;
}

// As an 8B model does: 33 layers, and 8 tokens to a MiB of f16 cache.
static void load_model(int weights) {
    const char *type = option("-ctk", "f16");
    double bits = strcmp(type, "f16") == 0 ? 16 : type[1] - '0' + 0.5, layers = atoi(option("-ngl", "99"));
    int fits = allocate((weights + atoi(option("-c", "4096")) / 8 * bits / 16) * (layers < 33 ? layers / 33 : 1));
    record("allocating", fits);
    while (!fits && access("fake/may-fail", F_OK)) usleep(2000);
    if (!fits) exit(1);
}

static void *answer_requests(void *unused) {
    for (int client; (client = accept(listener, NULL, NULL)) >= 0; close(client)) {
        char request[4096];
        if (read(client, request, sizeof request) <= 0) continue;
        record("asked", getpid());
        int status = access("loading", F_OK) ? 200 : 503;
        dprintf(client, "HTTP/1.1 %d \r\nContent-Length: 0\r\nConnection: close\r\n\r\n", status);
    }
    return unused;
}

static void serve(void) {
    int port = atoi(option("--port", "0"));
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    // Tests hold the port with a socket that does not listen, so that nobody else is given it.
    setsockopt(listener, SOL_SOCKET, SO_REUSEPORT, &(int){1}, sizeof(int));
    if (!port || bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 16)) exit(99);
    sigset_t all, before;
    sigfillset(&all), pthread_sigmask(SIG_BLOCK, &all, &before);
    pthread_create(&(pthread_t){0}, NULL, answer_requests, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void describe_terminal(void) {
    struct winsize size = {0};
    ioctl(2, TIOCGWINSZ, &size);
    record("terminals", isatty(0) + isatty(1) + isatty(2));
    record("columns", size.ws_col);
}

static void perform(char *step) {
    char *name = strsep(&step, " "), *text = step ? step : "";
    int number = atoi(text);
#define IS(word) (strcmp(name, word) == 0)
    if (IS("print")) dprintf(1, "%s\n", text);
    else if (IS("error")) dprintf(2, "%s\n", text);
    else if (IS("fragment")) dprintf(2, "%s", text);
    else if (IS("flood")) for (int kib = 0; kib < number; kib++) dprintf(2, "\xff%c%1022d", 0, kib);
    else if (IS("cat")) copy(0, 1);
    else if (IS("exit")) exit(number);
    else if (IS("raise")) setrlimit(RLIMIT_CORE, &(struct rlimit){0}), signal(number, SIG_DFL), raise(number);
    else if (IS("sleep")) usleep(number * 1000);
    else if (IS("ready")) record("ready", getpid());
    else if (IS("linger")) linger();
    else if (IS("await")) while (access(text, F_OK)) usleep(5000);
    else if (IS("signals")) while (signals_caught < number) usleep(2000);
    else if (IS("worker")) start_worker(text);
    else if (IS("vram")) { if (!allocate(number)) exit(1); }
    else if (IS("model")) load_model(number);
    else if (IS("terminal")) describe_terminal();
    else if (IS("serve")) serve();
    else if (IS("unserve")) shutdown(listener, SHUT_RDWR);
    else if (IS("shell")) { if (system(text)) exit(99); }
    else if (IS("setsid")) setsid();
    else if (IS("catch")) {
        int caught[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGWINCH};
        for (size_t i = 0; i < sizeof caught / sizeof *caught; i++) signal(caught[i], on_signal);
    } else if (*name) dprintf(2, "fake tool: no step `%s`\n", name), exit(99);
}

int main(int argc, char **argv) {
    snprintf(folder, sizeof folder, "%s/fake", getenv("FAKE_HOME"));
    int has_verb = argc == 3 && (strcmp(argv[1], "serve") == 0 || strcmp(argv[1], "cli") == 0);
    if (argc == 2 + has_verb && (strcmp(argv[argc - 1], "--help") == 0 || strcmp(argv[argc - 1], "-h") == 0)) {
        copy(open_in_folder(O_RDONLY, "help"), 1);
        return 0;
    }
    events = open_in_folder(O_WRONLY | O_APPEND | O_CREAT, "events");
    int run = record_run(argv);
    arguments = argv;

    static char script[65536];
    int file = open_in_folder(O_RDONLY, "steps");
    if (read(file, script, sizeof script - 1) < 0) return 99;
    close(file);
    char *later = script, *steps = strsep(&later, "|");
    while (run-- && later) steps = strsep(&later, "|");
    for (char *step; (step = strsep(&steps, ";"));) perform(step + strspn(step, " "));
}
