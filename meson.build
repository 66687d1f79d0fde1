project('bnorm', 'c',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'cpp_std=c++20', 'buildtype=release', 'warning_level=2',
                    'default_library=both'])

subdir('src')
subdir('selftest')

if get_option('tests')
  subdir('tests')
endif

if get_option('benchmarks')
  subdir('bench')
endif
