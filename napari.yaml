name: napari-cellclass
display_name: Cell classification
visibility: public
categories: [Segmentation, Measurement, Annotation]
contributions:
  commands:
    - id: napari-cellclass.panel
      title: "Cell classifier"
      python_name: napari_cellclass.widgets.panel.panel:Panel
    - id: napari-cellclass.tlbc
      title: "HEp-2 patterns (TLBC)"
      python_name: napari_cellclass.widgets.guided:TlbcWidget
    - id: napari-cellclass.centroblast
      title: "Centroblasts (spectral)"
      python_name: napari_cellclass.widgets.guided:CentroblastWidget
    - id: napari-cellclass.find_cells
      title: "Find cells"
      python_name: napari_cellclass.widgets.find_cells:FindCellsWidget
    - id: napari-cellclass.normalise
      title: "Papers, step 1: Normalise"
      python_name: napari_cellclass.widgets.paper_forms:NormaliseWidget
    - id: napari-cellclass.otsu
      title: "Papers, step 2: Otsu levels (HEp-2)"
      python_name: napari_cellclass.widgets.paper_forms:OtsuLevelsWidget
    - id: napari-cellclass.largest
      title: "Papers, step 2: Largest cell (H and E)"
      python_name: napari_cellclass.widgets.paper_forms:LargestCellWidget
    - id: napari-cellclass.features
      title: "Papers, step 3: Features"
      python_name: napari_cellclass.widgets.features_form:FeaturesWidget
    - id: napari-cellclass.classifier
      title: "Papers, step 4: Train and predict"
      python_name: napari_cellclass.widgets.classifier_form:TrainPredictWidget
    - id: napari-cellclass.read_image
      title: "Open a microscopy or whole-slide image"
      python_name: napari_cellclass.layers.contributions:get_image_reader
    - id: napari-cellclass.read_regions
      title: "Open QuPath annotations as regions"
      python_name: napari_cellclass.layers.contributions:get_regions_reader
    - id: napari-cellclass.read_study
      title: "Open a saved study or results"
      python_name: napari_cellclass.layers.contributions:get_study_reader
    - id: napari-cellclass.sample_follicle
      title: "Synthetic H&E follicle"
      python_name: napari_cellclass.layers.contributions:he__follicle
    - id: napari-cellclass.sample_homogeneous_positive
      title: "Synthetic HEp-2: homogeneous, positive"
      python_name: napari_cellclass.layers.contributions:hep2__homogeneous_positive
    - id: napari-cellclass.sample_homogeneous_intermediate
      title: "Synthetic HEp-2: homogeneous, intermediate"
      python_name: napari_cellclass.layers.contributions:hep2__homogeneous_intermediate
    - id: napari-cellclass.sample_fine_speckled_positive
      title: "Synthetic HEp-2: fine speckled, positive"
      python_name: napari_cellclass.layers.contributions:hep2__fine_speckled_positive
    - id: napari-cellclass.sample_fine_speckled_intermediate
      title: "Synthetic HEp-2: fine speckled, intermediate"
      python_name: napari_cellclass.layers.contributions:hep2__fine_speckled_intermediate
    - id: napari-cellclass.sample_coarse_speckled_positive
      title: "Synthetic HEp-2: coarse speckled, positive"
      python_name: napari_cellclass.layers.contributions:hep2__coarse_speckled_positive
    - id: napari-cellclass.sample_coarse_speckled_intermediate
      title: "Synthetic HEp-2: coarse speckled, intermediate"
      python_name: napari_cellclass.layers.contributions:hep2__coarse_speckled_intermediate
    - id: napari-cellclass.sample_centromere_positive
      title: "Synthetic HEp-2: centromere, positive"
      python_name: napari_cellclass.layers.contributions:hep2__centromere_positive
    - id: napari-cellclass.sample_centromere_intermediate
      title: "Synthetic HEp-2: centromere, intermediate"
      python_name: napari_cellclass.layers.contributions:hep2__centromere_intermediate
    - id: napari-cellclass.sample_nucleolar_positive
      title: "Synthetic HEp-2: nucleolar, positive"
      python_name: napari_cellclass.layers.contributions:hep2__nucleolar_positive
    - id: napari-cellclass.sample_nucleolar_intermediate
      title: "Synthetic HEp-2: nucleolar, intermediate"
      python_name: napari_cellclass.layers.contributions:hep2__nucleolar_intermediate
    - id: napari-cellclass.sample_negative
      title: "Synthetic HEp-2: negative"
      python_name: napari_cellclass.layers.contributions:hep2__negative
  widgets:
    - command: napari-cellclass.panel
      display_name: Cell classifier
    - command: napari-cellclass.tlbc
      display_name: HEp-2 patterns (TLBC)
    - command: napari-cellclass.centroblast
      display_name: Centroblasts (spectral)
    - command: napari-cellclass.find_cells
      display_name: Find cells
    - command: napari-cellclass.normalise
      display_name: "Papers, step 1: Normalise"
    - command: napari-cellclass.otsu
      display_name: "Papers, step 2: Otsu levels (HEp-2)"
    - command: napari-cellclass.largest
      display_name: "Papers, step 2: Largest cell (H and E)"
    - command: napari-cellclass.features
      display_name: "Papers, step 3: Features"
    - command: napari-cellclass.classifier
      display_name: "Papers, step 4: Train and predict"
  menus:
    napari/layers/filter:
      - command: napari-cellclass.normalise
    napari/layers/segment:
      - command: napari-cellclass.find_cells
      - command: napari-cellclass.otsu
      - command: napari-cellclass.largest
    napari/layers/measure:
      - command: napari-cellclass.features
    napari/layers/classify:
      - command: napari-cellclass.panel
      - command: napari-cellclass.tlbc
      - command: napari-cellclass.centroblast
      - command: napari-cellclass.classifier
  readers:
    - command: napari-cellclass.read_image
      # Plain TIFF is omitted: napari would prompt for a reader on every TIFF file.
      filename_patterns:
        ["*.nd2", "*.czi", "*.lif", "*.svs", "*.ndpi", "*.qptiff", "*.mrxs", "*.scn", "*.bif", "*.dcm"]
    - command: napari-cellclass.read_regions
      filename_patterns: ["*.geojson"]
    - command: napari-cellclass.read_study
      # napari matches by filename only, so accepting directories would shadow other readers.
      filename_patterns: ["*cellclass.json"]
  sample_data:
    - command: napari-cellclass.sample_follicle
      key: follicle
      display_name: "Synthetic H&E follicle"
    - command: napari-cellclass.sample_homogeneous_positive
      key: homogeneous-positive
      display_name: "Synthetic HEp-2: homogeneous, positive"
    - command: napari-cellclass.sample_homogeneous_intermediate
      key: homogeneous-intermediate
      display_name: "Synthetic HEp-2: homogeneous, intermediate"
    - command: napari-cellclass.sample_fine_speckled_positive
      key: fine-speckled-positive
      display_name: "Synthetic HEp-2: fine speckled, positive"
    - command: napari-cellclass.sample_fine_speckled_intermediate
      key: fine-speckled-intermediate
      display_name: "Synthetic HEp-2: fine speckled, intermediate"
    - command: napari-cellclass.sample_coarse_speckled_positive
      key: coarse-speckled-positive
      display_name: "Synthetic HEp-2: coarse speckled, positive"
    - command: napari-cellclass.sample_coarse_speckled_intermediate
      key: coarse-speckled-intermediate
      display_name: "Synthetic HEp-2: coarse speckled, intermediate"
    - command: napari-cellclass.sample_centromere_positive
      key: centromere-positive
      display_name: "Synthetic HEp-2: centromere, positive"
    - command: napari-cellclass.sample_centromere_intermediate
      key: centromere-intermediate
      display_name: "Synthetic HEp-2: centromere, intermediate"
    - command: napari-cellclass.sample_nucleolar_positive
      key: nucleolar-positive
      display_name: "Synthetic HEp-2: nucleolar, positive"
    - command: napari-cellclass.sample_nucleolar_intermediate
      key: nucleolar-intermediate
      display_name: "Synthetic HEp-2: nucleolar, intermediate"
    - command: napari-cellclass.sample_negative
      key: negative
      display_name: "Synthetic HEp-2: negative"
