! Each element is 10 * row + column.
program arrays
  type cell
    real :: x
    integer :: tag
  end type
  real :: fixed(2, 3), shifted(-1:0, 0:2)
  real(8), allocatable :: grown(:, :), unset(:)
  type(cell), target :: cells(3)
  real, pointer :: xs(:)
  real, pointer :: backwards(:)
  real, allocatable :: large(:, :)
  integer :: i, j
  allocate(grown(2, 3))
  fixed = reshape([((10 * i + j, i = 1, 2), j = 1, 3)], [2, 3])
  grown = fixed
  shifted = fixed
  cells%x = fixed(2, :)
  if (allocated(unset)) stop
  xs => cells%x
  backwards => cells(3:1:-1)%x
  large = spread(fixed(1, :), 1, 50000)
  call show(fixed(1, :), fixed(2:1:-1, :), fixed(:, 3:1:-2), fixed)
contains
  subroutine show(row, flipped, skipping, unsized)
    real :: row(:), flipped(:, :), skipping(:, :), unsized(*)
    print *, row, flipped, skipping, unsized(1)  ! in show
  end subroutine
end program
