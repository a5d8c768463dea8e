# From a checkout: conda env create -f environment.yml && conda activate evalkit && make demo PYTHON=python
name: evalkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - anywidget>=0.9
  - ipykernel>=6.29
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - nbconvert>=7.16
  - numpy>=2.0
  - pandas>=2.2
  - papermill>=2.6
  - plotly>=6.0
  - pip
  - pip:
      - --editable .
