add_languages('cpp', native: false)
cpp = meson.get_compiler('cpp')
bench_deps = [bnorm_dep, dependency('benchmark', include_type: 'system'),
              dependency('openmp', language: 'cpp')]

# The memory limit uses the widest loads and stores of the machine that builds it.
limit = static_library('limit', 'limit.cpp', dependencies: bench_deps,
  cpp_args: meson.is_cross_build() ? [] : cpp.get_supported_arguments('-march=native'))
harness = static_library('harness',
  'driver.cpp', 'operations.cpp', 'problem.cpp', 'race.cpp', 'shapes.cpp',
  include_directories: '../examples', dependencies: bench_deps, link_whole: limit)

executable('bnorm-bench', 'main.cpp', link_with: harness, dependencies: bench_deps)
executable('bnorm-online', 'online.cpp', 'race.cpp', dependencies: bench_deps)

peers = get_option('peers')
if peers != ''
  peers_dep = declare_dependency(
    compile_args: ['-isystem' + peers / 'include',
                   '-isystem' + peers / 'include/torch/csrc/api/include'],
    # The peers' C++ and OpenMP runtimes are newer than the system's, and serve the whole process.
    link_args: ['-L' + peers / 'lib', '-Wl,-rpath,' + peers / 'lib', '-Wl,--allow-shlib-undefined',
                '-ldnnl', '-ltorch_cpu', '-lc10'])
  executable('bnorm-peers', 'peers/main.cpp', 'peers/aten.cpp', 'peers/onednn.cpp',
    link_with: harness, dependencies: [bench_deps, peers_dep])
endif
