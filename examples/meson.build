example_cc = meson.get_compiler('c')
example_deps = [bnorm_dep, example_cc.find_library('m', required: false)]
wanted = get_option('example_libraries')

classifier = static_library('classifier', 'classifier.c', dependencies: example_deps)
extra_deps = {
  'demo': declare_dependency(link_with: classifier),
  'adapt': declare_dependency(link_with: classifier),
  'fusion': declare_dependency(),
  'inference': declare_dependency(),
  'statistics': declare_dependency(),
  'openmp': dependency('openmp', language: 'c', required: wanted),
  'pthreadpool': example_cc.find_library('pthreadpool', has_headers: 'pthreadpool.h',
                                         required: wanted),
}
foreach name, extra : extra_deps
  if extra.found()
    test(name, executable('bnorm-' + name, name + '.c', dependencies: [example_deps, extra]),
         suite: 'examples', timeout: 300)
  endif
endforeach

# Meson's own 'mpi' dependency knows only Open MPI.
mpi = dependency('mpich', 'ompi-c', required: wanted, include_type: 'system')
mpiexec = find_program('mpiexec', required: wanted)
if mpi.found() and mpiexec.found()
  test('mpi', mpiexec, suite: 'examples', timeout: 300,
       args: ['-n', '2', executable('bnorm-mpi', 'mpi.c', dependencies: [example_deps, mpi])])
endif
