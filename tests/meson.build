test_args = ['-D_DEFAULT_SOURCE']
threads_dep = dependency('threads')

# Linked statically, so that --wrap reaches the library's malloc.
suite = executable('bnorm-tests',
  'emulator.c', 'overlap.c', 'support.c',
  'test_accuracy.c', 'test_activations.c', 'test_behaviour.c', 'test_dispatch.c', 'test_errors.c',
  'test_inference.c', 'test_onnx.c', 'test_overlap.c', 'test_phases.c', 'test_resources.c',
  'test_shapes.c', 'test_sizes.c',
  c_args: test_args + ['-DPROJECT_VERSION="@0@"'.format(meson.project_version()),
                       '-DSANITIZED=@0@'.format((get_option('b_sanitize') != 'none').to_int())],
  link_args: '-Wl,--wrap=malloc',
  dependencies: [checks_dep, bnorm_static_dep, dependency('criterion'), threads_dep],
  override_options: 'optimization=1')
test('criterion', suite, suite: 'criterion', timeout: 1800)

threads = executable('bnorm-threads', 'threads.c', c_args: test_args,
  dependencies: [checks_dep, bnorm_static_dep, threads_dep])
test('threads', threads, suite: 'threads', timeout: 600)

if '-fsanitize=fuzzer-no-link' in get_option('c_args')
  fuzzer = executable('bnorm-fuzz', 'fuzz.c', 'overlap.c', link_args: '-fsanitize=fuzzer',
    dependencies: [checks_dep, bnorm_static_dep])
  test('fuzz', fuzzer, args: ['-seed=1', '-runs=5000', '-max_len=96', '-len_control=0'],
    suite: 'fuzz', timeout: 600)
endif
